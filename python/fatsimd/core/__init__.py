"""What all front ends share: the machine, the planner, caches, receipts, events and checks of arguments."""
