"""One folder for each feature. The planner uses their rules and passes, which import no torch."""
