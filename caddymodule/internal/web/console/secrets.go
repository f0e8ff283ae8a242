package console

import (
	"crypto/rand"
	"crypto/sha256"
	"maps"
	"slices"
	"sync"
	"time"
)

// A digest stands for a secret in memory. Looking one up takes no time that depends on the secret.
type digest [sha256.Size]byte

func digestOf(secret string) digest { return sha256.Sum256([]byte(secret)) }

// A secretSet holds each secret for life. Once it has limit of them, a new one pushes out the oldest.
type secretSet struct {
	life  time.Duration
	limit int

	mu    sync.Mutex
	added map[digest]time.Time
}

func newSecretSet(life time.Duration, limit int) *secretSet {
	return &secretSet{life: life, limit: limit, added: map[digest]time.Time{}}
}

// issue adds a new random secret.
func (s *secretSet) issue() string {
	secret := rand.Text()
	s.add(secret)
	return secret
}

func (s *secretSet) add(secret string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.added) >= s.limit {
		oldest := slices.MinFunc(slices.Collect(maps.Keys(s.added)), func(a, b digest) int { return s.added[a].Compare(s.added[b]) })
		delete(s.added, oldest)
	}
	s.added[digestOf(secret)] = time.Now()
}

func (s *secretSet) has(secret string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hasLocked(digestOf(secret))
}

// take removes a secret, and reports whether the set had it.
func (s *secretSet) take(secret string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := digestOf(secret)
	had := s.hasLocked(d)
	delete(s.added, d)
	return had
}

func (s *secretSet) hasLocked(d digest) bool {
	added, ok := s.added[d]
	return ok && time.Since(added) < s.life
}
