package rig

import (
	"context"
	"os/exec"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Bounded returns a context that turns a hang into a failure.
func Bounded(tb TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 90*time.Second)
	tb.Cleanup(cancel)
	return ctx
}

// Put returns the revision that it has made.
func Put(tb TB, kv clientv3.KV, key, value string, opts ...clientv3.OpOption) int64 {
	tb.Helper()
	resp, err := kv.Put(Bounded(tb), key, value, opts...)
	if err != nil {
		tb.Fatalf("putting %q: %v", key, err)
	}
	return resp.Header.Revision
}

// Command returns "caddy etcd <args>" for this Caddy. It is killed when ctx ends.
func (c *Caddy) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, Binary(c.tb, "caddy"), append([]string{"etcd"}, append(args, "--address", c.Admin)...)...)
	cmd.Env = c.environment()
	return cmd
}

// Run returns the standard output of a Command, which must succeed.
func (c *Caddy) Run(args ...string) string {
	c.tb.Helper()
	cmd, stderr := c.Command(Bounded(c.tb), args...), new(strings.Builder)
	cmd.Stderr = stderr
	out, err := cmd.Output()
	if err != nil {
		c.tb.Fatalf("caddy etcd %q: %v\n%s", args, err, stderr)
	}
	return string(out)
}
