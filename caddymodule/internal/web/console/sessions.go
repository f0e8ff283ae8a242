package console

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/internal/recent"
)

const (
	// rootGrace is how long after etcd's last word on it a login counts as root's while etcd cannot be asked.
	rootGrace = time.Hour

	maxSessions = 1000
	// maxStrangers bounds the questions in progress about logins that have no session.
	maxStrangers = 8
)

// sessions remember what etcd has said of logins. The cookie is all that a visitor needs, so one
// that is forgotten, or that comes from another proxy, only costs a question.
type sessions struct {
	ask       func(_ context.Context, _ login, last rights) (rights, error)
	strangers *semaphore.Weighted

	// mu guards byLogin, and each session's confirmed and rights. It is never held while asking.
	mu      sync.Mutex
	byLogin map[digest]*session
}

// A session is a login that etcd has accepted.
type session struct {
	verdict recent.Answer[verdict]
	// confirmed is when etcd last did so, and with which rights. They change only while verdict is asked for.
	confirmed time.Time
	rights
}

type verdict struct {
	rights rights
	err    error
}

func newSessions(ask func(context.Context, login, rights) (rights, error)) *sessions {
	return &sessions{ask: ask, strangers: semaphore.NewWeighted(maxStrangers), byLogin: map[digest]*session{}}
}

func (l login) key() digest { return digestOf(l.encode()) }

// rightsOf fails with errNoEtcd if etcd gives no verdict.
func (s *sessions) rightsOf(ctx context.Context, who login) (rights, error) {
	key := who.key()
	s.mu.Lock()
	known := s.byLogin[key]
	s.mu.Unlock()
	if known == nil {
		if !s.strangers.TryAcquire(1) {
			return rights{}, busy("The console is checking too many logins.")
		}
		defer s.strangers.Release(1)
		// The question counts until it is answered, although its caller may have gone.
		known, ctx = new(session), context.WithoutCancel(ctx)
	}
	v, err := known.verdict.Get(ctx, answerLife, func(ctx context.Context) verdict {
		found, err := s.ask(ctx, who, known.rights)
		if err == nil {
			s.confirm(key, known, found)
		} else if !errors.Is(err, errNoEtcd) {
			s.forget(who)
		}
		return verdict{found, err}
	})
	if err != nil {
		return rights{}, err
	}
	return v.rights, v.err
}

func (s *sessions) confirm(key digest, confirmed *session, found rights) {
	s.mu.Lock()
	defer s.mu.Unlock()
	confirmed.confirmed, confirmed.rights = time.Now(), found
	s.byLogin[key] = confirmed
	if len(s.byLogin) <= maxSessions {
		return
	}
	// The oldest goes, but other users cannot push out root, who needs its session when etcd is down.
	for otherKey, other := range s.byLogin {
		least := s.byLogin[key]
		if least.root && !other.root || least.root == other.root && other.confirmed.Before(least.confirmed) {
			key = otherKey
		}
	}
	delete(s.byLogin, key)
}

// wasRoot reports whether etcd's last word on a login was that it is root's, within rootGrace.
func (s *sessions) wasRoot(who login) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	known := s.byLogin[who.key()]
	return known != nil && known.root && time.Since(known.confirmed) < rootGrace
}

func (s *sessions) forget(who login) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.byLogin, who.key())
}
