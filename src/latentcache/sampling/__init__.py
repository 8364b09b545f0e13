"""From cached rows to training batches: splits, statistics, fields, order and gather."""
