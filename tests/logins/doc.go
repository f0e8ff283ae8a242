// Package logins tests the reuse of tokens, the queue of logins and the guard against
// guessing. etcd's own answer to a login is the right one.
package logins
