package cluster

import "context"

// Scoped returns ctx for a loop that another owner runs, and without which the cluster is not ready.
func (c *Cluster) Scoped(ctx context.Context) context.Context { return c.loops.Context(ctx) }
