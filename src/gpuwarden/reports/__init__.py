"""The history of the fleet, from any server that speaks PromQL."""
