// Package rig runs Caddy, etcd and etcd's gRPC proxy as real processes on
// loopback, for the end-to-end tests and the benchmark.
//
// Whatever a function starts is stopped by the cleanup of the [TB] it was
// given. A function that returns no error reports failure through TB.Fatalf,
// so call it from the goroutine that owns the TB.
//
// Under "go test -short", a test is skipped as soon as it asks for a program or a process.
package rig

import (
	"testing"
	"time"
)

const (
	// patience bounds every wait. It is long because a wait that succeeds
	// never pays for it, and a busy machine should not fail a test.
	patience     = 30 * time.Second
	pollInterval = 10 * time.Millisecond
)

// TB is the part of testing.TB that the rig uses. Fatalf must not return, and
// cleanups must run in reverse order.
type TB interface {
	Helper()
	Fatalf(format string, args ...any)
	Logf(format string, args ...any)
	Cleanup(func())
	TempDir() string
	Failed() bool
}

// Eventually polls cond until it holds, and fails after 30 seconds.
func Eventually(tb TB, what string, cond func() bool) {
	tb.Helper()
	deadline := time.Now().Add(patience)
	for !cond() {
		if time.Now().After(deadline) {
			tb.Fatalf("waited %v for: %s", patience, what)
		}
		time.Sleep(pollInterval)
	}
}

// Slow skips a test that takes seconds, under "go test -short".
func Slow(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("it is too slow for -short")
	}
}

// skipIfShort keeps "go test -short" from building or starting any program.
func skipIfShort(tb TB) {
	if t, isTest := tb.(testing.TB); isTest && testing.Short() {
		t.Skip("it runs real processes, which -short leaves out")
	}
}
