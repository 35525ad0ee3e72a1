"""A folder for each subject. It takes its measurements, and derives its ratios and tables from them."""
