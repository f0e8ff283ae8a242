// Package discovery tests etcd_discovery and the discover option, on real Caddy
// and etcd processes.
package discovery
