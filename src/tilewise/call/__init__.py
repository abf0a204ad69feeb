"""What happens at a call: sorting arguments, finding a cached trace and plan, and launching."""
