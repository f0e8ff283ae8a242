package authz

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// With auth on, etcd may log each question from nobody, so those are rarer.
const (
	authOffInterval = time.Second
	authOnInterval  = 5 * time.Second
)

// An answer of etcd's counts for WasAllowed if it came no more than this before etcd was lost.
const (
	authOffMemory = 3 * authOffInterval
	grantMemory   = time.Minute
)

// WasAllowed reports, without asking, whether etcd's last word before it was lost was that who may
// read the range. It knows that auth was off only if Run has been told to Track that.
func (a *Authorizer) WasAllowed(who upstream.Credential, key, end []byte, lost time.Time) bool {
	if lost.Sub(a.up.AuthOffAt()) <= authOffMemory {
		return true
	}
	if expiry := claimsOf(who.Token()).ExpiresAt; expiry != nil && expiry.Before(time.Now()) {
		return false
	}
	a.mu.RLock()
	defer a.mu.RUnlock()
	since := lost.Add(-grantMemory)
	return a.memory.young[who].allowed(key, end, since) || a.memory.old[who].allowed(key, end, since)
}

// Answers asks about the range afresh, and reports whether etcd has said either yes or no.
func (a *Authorizer) Answers(ctx context.Context, who upstream.Credential, key, end []byte) bool {
	asked := span{string(key), string(end)}
	err := a.ask(ctx, who, asked)
	if upstream.Denied(err) {
		a.locked(func() { a.noteRefusal(who, asked, err) })
	}
	return err == nil || upstream.Denied(err)
}

// noteRefusal needs the lock.
func (a *Authorizer) noteRefusal(who upstream.Credential, refused span, denial error) {
	a.up.ForgetAuthOff()
	for _, r := range []*reader{a.memory.young[who], a.memory.old[who]} {
		if r != nil {
			r.withdraw(refused, upstream.Stale(denial))
		}
	}
}

// Track has Run keep asking whether auth is on.
func (a *Authorizer) Track() { a.tracking.Ring() }

// Run does nothing before Track, and returns when ctx ends.
func (a *Authorizer) Run(ctx context.Context) {
	select {
	case <-a.tracking:
	case <-ctx.Done():
	}
	for ctx.Err() == nil {
		asking, cancel := context.WithTimeout(ctx, askTimeout)
		interval := authOffInterval
		if _, err := a.up.Link(asking); err == nil && a.up.AuthEnabled(asking) {
			interval = authOnInterval
		}
		cancel()
		wake.Sleep(ctx, interval)
	}
}
