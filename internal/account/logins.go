package account

import (
	"hash/maphash"
	"sync"
)

// maxLogins is how many tokens one generation holds.
const maxLogins = 1 << 20

var tokenSeed = maphash.MakeSeed()

// Logins knows whose some tokens are. It keeps only their hashes, in two generations: when the
// newer is full the older is dropped, and a token that is used moves to the newer. The zero value
// is ready.
type Logins struct {
	mu           sync.Mutex
	newer, older map[uint64]Name
}

// Add is for a token that etcd has given out or accepted.
func (l *Logins) Add(token string, user Name) {
	hash := maphash.String(tokenSeed, token)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.add(hash, user)
}

func (l *Logins) add(hash uint64, user Name) {
	if l.newer == nil || len(l.newer) >= maxLogins {
		l.newer, l.older = map[uint64]Name{}, l.newer
	}
	l.newer[hash] = user
}

// Find returns whose a token is.
func (l *Logins) Find(token string) (user Name, known bool) {
	hash := maphash.String(tokenSeed, token)
	l.mu.Lock()
	defer l.mu.Unlock()
	if user, known = l.newer[hash]; known {
		return user, true
	}
	if user, known = l.older[hash]; known {
		l.add(hash, user)
	}
	return user, known
}
