// Package leases tests keep-alive multiplexing and strict deadlines on real
// processes.
package leases
