"""Tables, plots and reports of a sweep's results."""
