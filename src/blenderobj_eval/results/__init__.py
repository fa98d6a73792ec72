"""The results directory: schema, store, migration, aggregation, ranking and compatibility."""
