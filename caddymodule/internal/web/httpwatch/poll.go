package httpwatch

import (
	"context"
	"errors"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/snapshot"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// gatherWait is how long a reply waits for history that is still being read.
const gatherWait = 500 * time.Millisecond

// poll waits for a change, and adds those that follow it without a wait.
func (s *session) poll(ctx context.Context) (watchproxy.Update, error) {
	// The timeout is for changes yet to come, and must not cut off those that have.
	all, err := s.backlog(ctx, time.Now().Add(gatherWait))
	s.advance(all)
	if err == nil && empty(all) {
		all, err = s.next(ctx, time.Until(s.began.Add(s.timeout)))
	}
	if err != nil || all.Snapshot {
		return all, err
	}
	// A snapshot that falls due from here on is not sent, and must not be held.
	defer s.follower.Release()
	if empty(all) {
		return all, nil
	}
	size := sizeOf(all)
	for deadline := time.Now().Add(gatherWait); ; {
		more, err := s.backlog(ctx, deadline)
		// What does not fit is the next poll's, as is a snapshot or an error.
		size += sizeOf(more)
		if err != nil || more.Snapshot || empty(more) || size > s.handler.MaxResponse || s.claim.Resize(size) != nil {
			return all, nil
		}
		s.advance(more)
		all.Revision, all.Items = more.Revision, append(all.Items, more.Items...)
	}
}

// backlog returns the next update that the mirror already has, or the zero
// Update if there is none or the deadline has passed.
func (s *session) backlog(ctx context.Context, deadline time.Time) (watchproxy.Update, error) {
	if !time.Now().Before(deadline) {
		return watchproxy.Update{}, nil
	}
	update, err := within(ctx, time.Until(deadline), s.follower.Backlog)
	if err != nil && (ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded)) {
		return watchproxy.Update{}, nil
	}
	return update, err
}

// itemSize is an item's charge against a limit in bytes.
func itemSize(item watchproxy.Item) int { return snapshot.ItemCost + len(item.Key) + len(item.Value) }

func sizeOf(u watchproxy.Update) (size int) {
	for _, item := range u.Items {
		size += itemSize(item)
	}
	return size
}
