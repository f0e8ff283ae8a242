package lease

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// shortcutPause follows a shortcut that could not be opened, or that fell silent.
const shortcutPause = 3 * time.Second

// A shortcut is a connection to the leader, for the renewals that a follower would pass on to it.
// That saves each a round trip between members, and most of its cost to etcd.
//
// The pool opens one only when holders have to wait. It is not probed: it is closed at the first
// doubt, and renewals then go to the member in use again.
type shortcut struct {
	*upstream.Visit
	close context.CancelFunc
	// heardAt is when it last brought a reply, or was opened, in Unix nanoseconds.
	heardAt atomic.Int64
}

func (s *shortcut) heard() { s.heardAt.Store(time.Now().UnixNano()) }

func (s *shortcut) quietFor() time.Duration { return time.Since(time.Unix(0, s.heardAt.Load())) }

// shortcutFor returns nil if who's renewals go to the member in use.
func (p *pool) shortcutFor(who upstream.Credential) *shortcut {
	if !who.MayVisit() {
		return nil
	}
	return p.shortcut.Load()
}

// openShortcuts keeps one open whenever it is wanted, until ctx ends.
func (p *pool) openShortcuts(ctx context.Context) {
	for {
		select {
		case <-p.shortcutWanted:
		case <-ctx.Done():
			return
		}
		if leaderMoved := p.keepShortcut(ctx); leaderMoved {
			p.shortcutWanted.Ring()
		} else {
			wake.Sleep(ctx, shortcutPause)
		}
	}
}

// keepShortcut opens one, and returns when it has closed.
func (p *pool) keepShortcut(ctx context.Context) (leaderMoved bool) {
	link, err := p.up.Link(ctx)
	if err != nil {
		return false
	}
	ctx, cancel := link.Bind(ctx)
	defer cancel()
	visit, term, err := p.up.VisitLeader(ctx)
	if err != nil {
		return false
	}
	defer visit.Close()
	s := &shortcut{Visit: visit, close: cancel}
	s.heard()
	p.shortcut.Store(s)
	defer p.shortcut.Store(nil)
	for wake.Sleep(ctx, reviewInterval) && s.quietFor() < baseIdle {
		if p.up.Origin().Term > term {
			return true
		}
	}
	return false
}
