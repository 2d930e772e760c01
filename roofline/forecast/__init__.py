"""The latency and throughput of one layout, for one workload and one number of replicas."""
