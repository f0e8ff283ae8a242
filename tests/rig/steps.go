package rig

import (
	"context"
	"os/exec"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Bounded returns a context that ends with the test, or after three minutes, which turns a
// hang into a failure.
func Bounded(tb testing.TB) context.Context {
	// The first use builds these, which may take longer than that.
	Binary(tb, "caddy")
	Binary(tb, "etcd")
	ctx, cancel := context.WithTimeout(tb.Context(), 3*time.Minute)
	tb.Cleanup(cancel)
	return ctx
}

// Must fails on the error of a call whose result is not needed: Must(tb)(client.Delete(ctx, key)).
func Must(tb TB) func(any, error) {
	return func(_ any, err error) {
		tb.Helper()
		if err != nil {
			tb.Fatalf("unexpected error: %v", err)
		}
	}
}

// Put returns the revision that it has made.
func Put(tb testing.TB, kv clientv3.KV, key, value string, opts ...clientv3.OpOption) int64 {
	tb.Helper()
	resp, err := kv.Put(Bounded(tb), key, value, opts...)
	if err != nil {
		tb.Fatalf("putting %q: %v", key, err)
	}
	return resp.Header.Revision
}

// Compact discards the history before a revision, and waits until it is gone from etcd's disk.
func Compact(tb testing.TB, kv clientv3.KV, revision int64) {
	tb.Helper()
	if _, err := kv.Compact(Bounded(tb), revision, clientv3.WithCompactPhysical()); err != nil {
		tb.Fatalf("compacting at %d: %v", revision, err)
	}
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
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	cmd, stderr := c.Command(ctx, args...), new(strings.Builder)
	cmd.Stderr = stderr
	out, err := cmd.Output()
	if err != nil {
		c.tb.Fatalf("caddy etcd %q: %v\n%s", args, err, stderr)
	}
	return string(out)
}
