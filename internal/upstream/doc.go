// Package upstream is the proxy's way to an etcd cluster.
//
// An address is not a member. A balancer may give each connection another one, and
// an address that a member advertises may be somebody else's from here. So this
// package judges connections, each of which is dialled once and never again:
//
//   - A connection's own goroutine gathers facts: who answers, whether its history
//     is the mirror's (proof.go), and how well it is doing (probe.go).
//   - Run turns the facts into decisions: which cluster is meant (succession.go),
//     which connections carry calls, which are given up and what is dialled next
//     (choice.go), and what the proxy says of the cluster (health.go).
//   - A call takes a stream on a connection of its class (pool.go), and ends with
//     that connection.
//   - A caller's Identity is a login that the proxy keeps for it (sessions.go), or
//     connections with a certificate in its name (certified.go).
//   - What is meant for one member goes on a connection of its own (survey.go).
//
// One lock, Upstream.mu, guards all facts and decisions. No I/O is done under it.
package upstream
