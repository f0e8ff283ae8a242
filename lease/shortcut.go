package lease

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// shortcutPause follows a shortcut that could not be opened, or that fell silent.
const shortcutPause = time.Second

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
		if overtaken := p.tryShortcut(ctx); overtaken {
			p.shortcutWanted.Ring()
		}
	}
}

// tryShortcut keeps one for as long as it can, and then pauses. An election or a change of the
// member in use overtakes both. Renewals pile up just then, so the next must be opened at once.
func (p *pool) tryShortcut(ctx context.Context) (overtaken bool) {
	link, err := p.up.Link(ctx)
	if err != nil {
		return false
	}
	ctx, unbind := link.Bind(ctx)
	defer unbind()
	term := p.up.Origin().Term
	err = p.keepShortcut(ctx, term)
	for began := time.Now(); time.Since(began) < shortcutPause; {
		if !wake.Sleep(ctx, reviewInterval) || p.up.Origin().Term > term || errors.Is(err, rpctypes.ErrNoLeader) {
			return true
		}
	}
	return false
}

// keepShortcut opens one, and returns when it has closed or term is over.
func (p *pool) keepShortcut(ctx context.Context, term uint64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	visit, err := p.up.VisitLeader(ctx)
	if err != nil {
		return err
	}
	defer visit.Close()
	s := &shortcut{Visit: visit, close: cancel}
	s.heard()
	p.shortcut.Store(s)
	defer p.shortcut.Store(nil)
	for wake.Sleep(ctx, reviewInterval) {
		if s.quietFor() >= baseIdle || p.up.Origin().Term > term {
			break
		}
	}
	return nil
}
