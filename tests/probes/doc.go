// Package probes compares the proxy's HTTP routes with etcd's, in each state of a cluster. CI runs
// it on every supported release of etcd.
package probes
