"""One folder for each feature. Its rules and passes import no torch, so the planner can use them."""
