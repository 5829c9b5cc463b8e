"""Finding wrong labels, copies, leaks and outliers in a data set."""
