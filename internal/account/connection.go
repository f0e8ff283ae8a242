package account

import (
	"slices"
	"sync"
	"time"
)

// maxSharers is how many clients a connection counts for. Most have two: an address that logged
// in, and the user that it became.
const maxSharers = 4

// A Connection counts for the last few clients that have called on it, and holds their accounts,
// until it closes. The zero value is ready.
type Connection struct {
	mu       sync.Mutex
	closed   bool
	accounts []*Account

	firstCallAt time.Time
}

// note is for an account that the caller holds.
func (c *Connection) note(a *Account) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.firstCallAt.IsZero() {
		c.firstCallAt = time.Now()
	}
	if c.closed || slices.Contains(c.accounts, a) {
		return
	}
	if len(c.accounts) == maxSharers {
		c.accounts[0].hangUp()
		c.accounts = slices.Delete(c.accounts, 0, 1)
	}
	c.accounts = append(c.accounts, a.book.hold(a.name))
	a.countConnections(1)
}

// CountsFor reports whether a client of b's is one of the connection's.
func (c *Connection) CountsFor(b *Book, name Name) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(c.accounts, func(a *Account) bool { return a.book == b && a.name == name })
}

// FirstCallAt is when its first call began.
func (c *Connection) FirstCallAt() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.firstCallAt
}

// Closed reports whether Close has been called.
func (c *Connection) Closed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed
}

// Close does not block.
func (c *Connection) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range c.accounts {
		a.hangUp()
	}
	c.closed, c.accounts = true, nil
}

func (a *Account) hangUp() {
	a.countConnections(-1)
	a.book.release(a)
}

func (a *Account) countConnections(n int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.counts.Connections += n
}
