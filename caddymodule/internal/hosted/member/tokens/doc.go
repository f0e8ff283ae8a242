// Package tokens reads a hosted member's auth_token, and keeps the member from
// having any part in a token that can be guessed.
//
// The problem. etcd leaves --auth-token to each member, and never compares it. A
// login is a raft entry, from which every member with simple tokens derives the
// token "<prefix>.<raft index>". The member that took the login chooses the random
// prefix, and one that signs JWTs leaves it empty. So where the two kinds meet,
// each login at a JWT member gives the simple members a token that anyone can
// work out.
//
// The idea. A [Gate] stands before each hosted member's ports, and closes both ends
// of that path. It needs to know nothing about the other members.
//
// The invariants:
//
//   - No token with an empty prefix reaches a hosted member.
//   - A hosted member that signs JWTs writes no login to the raft log. That protects
//     the members that have no gate.
//
// Members whose tokens differ then merely refuse each other's. [Compare] spares a
// cluster that, when a member is about to join it.
package tokens
