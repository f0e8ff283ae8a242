// Package tokens keeps a hosted member's auth tokens the same as its cluster's.
//
// The problem. etcd leaves --auth-token to each member, and never compares it. A
// login is a raft entry, from which every member with simple tokens derives the
// token "<prefix>.<raft index>". The member that took the login chooses the random
// prefix, and one that signs JWTs leaves it empty. So where the two kinds meet,
// each login at a JWT member gives the simple members a token that anyone can
// work out. Members with different JWT keys merely refuse each other's tokens.
//
// The idea. A [Gate] stands before each hosted member's ports, and a [Guard] asks
// the other voters what tokens they have. They can tell only while auth is on, so
// the guard goes on asking for as long as the node has a member.
//
// The invariants:
//
//   - No token with an empty prefix reaches a hosted member, whatever the guard
//     knows.
//   - A hosted member that signs JWTs takes no login until the guard has found it
//     to agree with its cluster. That protects the members that have no gate.
//   - A member that is found to differ serves no client. It keeps its vote for as
//     long as the others may need it for a quorum.
package tokens
