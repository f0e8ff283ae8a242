// Package dropin tests the proxy with what operators already have: etcdctl, probes, SRV records,
// and the command lines of etcd's gRPC proxy.
package dropin
