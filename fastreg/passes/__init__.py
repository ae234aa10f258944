"""Running a kernel over all rows and merging the results."""
