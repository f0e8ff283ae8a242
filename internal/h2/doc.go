// Package h2 is an HTTP/2 server for very many connections that are mostly silent.
//
// A Server stands between a listener and net/http. It greets each connection, keeps
// those that speak HTTP/2, and passes the others on. Its requests go to the same
// http.Server's handler, each on a goroutine, as they would in net/http.
//
// What differs is that nothing is held while nothing happens:
//
//   - A connection has a reader only while frames arrive. Then it is parked, and epoll
//     starts another when there is more. See read.go.
//   - It has no writer. Whoever has output appends it to a pooled buffer, and writes that
//     unless another goroutine is doing so. See write.go.
//   - A handler may detach its stream and return. The stream then has an Owner, which is
//     run whenever there is something to do. See detach.go.
//
// One lock for each connection guards it and its streams. It is never held during I/O,
// and the only code of others that runs under it is a context's cancel function,
// Owner.Stalled, and the http.Server's ConnState and ConnContext. A Server's lock may be
// taken under it, but not the other way round.
//
// What a peer can make the server hold or do is bounded in limits.go and unread.go.
package h2
