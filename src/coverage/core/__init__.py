"""The pure core: transforms batches of records into batches of results, with no I/O and no wall clock."""
