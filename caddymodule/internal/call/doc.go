// Package call has what the stages of the pipeline share: the table of methods, the call with its
// caller, and the reply.
//
// A call goes in through the stages in order, and its reply comes back through them in reverse. A
// stage may refuse the call, change it, answer it or pass it on, and knows no other stage. It leaves
// what later ones need on the Call. Package pipeline lists the stages, and each is a package
// under stage/.
//
// A watch or keep-alive stream passes through once, as it opens. It then goes on without a
// goroutine, and with no more of the Call than the rules that stages have put on it.
package call
