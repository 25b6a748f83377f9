"""The stages around --method refine's steps: the plan, the frozen blocks' tokens, and the metric at the end."""
