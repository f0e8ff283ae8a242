// Package deploy tests the files in docs/deploy, and the Dockerfile, against the real program.
//
// It needs only Go. The checks that need promtool, Prometheus or systemd-analyze are in
// tests/interop, which shares the helpers that are exported here.
package deploy
