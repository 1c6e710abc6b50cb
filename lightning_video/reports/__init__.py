"""The self-contained `report.html` of a run and of a sweep, made from their files alone."""
