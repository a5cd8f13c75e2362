"""What every engine does in a step: batch the requests, place their state, and sample."""
