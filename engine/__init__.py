"""One case at a time: inspect, policy, guard, resolve, execute, verify."""
