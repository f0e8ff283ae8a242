// Package upstream is the proxy's way to an etcd cluster.
//
// An address is not a member. A balancer may give each connection another one, and
// an address that a member advertises may be somebody else's from here. So this
// package judges connections, each of which is dialled once and never again. A
// connection's own goroutine finds out who answers, whether its history is the
// mirror's (proof.go), and how well it is doing (probe.go).
//
// An Upstream composes these parts:
//
//	logins       the tokens of the proxy's own user, and of identities
//	addressBook  where connections may be dialled, and who is expected there
//	connections  the open connections, in pools, and the calls that wait for one
//	choice       which cluster is meant, which member is used, and what is dialled next
//	readiness    what the proxy says of that: its fault, and whether there is a leader
//	facts        whether auth is on, etcd's release, and its alarms
//	nameChecks   which users a wildcard must not reach
//	callers      as whom a client's call is made
//	visits       connections to one chosen member
//
// The four from addressBook to readiness share a stateLock.
package upstream
