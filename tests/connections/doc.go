// Package connections tests the etcd listener wrapper inside a real Caddy.
package connections
