"""What `kvx bench` and the scripts in benchmarks/ share: cases, contenders, timing and reports."""
