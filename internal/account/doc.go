// Package account keeps one account for each client of a cluster: what it has open, what it has
// done, and what it may still do.
//
// A call is tied to its client's Account from Book.Open until it ends. Limits are not stored in
// accounts. Each use reads them from the call's Policy, so a reload changes them for open streams
// too. What a client has used up is in an allowance, of which it has one for each handler.
//
// An account is held for as long as its client has a call or a connection, and those have limits
// of their own. Of the others the Book keeps a fixed number.
//
// Locks are taken in this order: a Connection's, the Book's, an Account's. None is held for
// more than a short step, and an Account's may be taken under any lock of another package.
package account
