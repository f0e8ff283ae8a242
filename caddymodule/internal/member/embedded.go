package member

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// cureInterval is how often a refused member looks for a corrected config.
const cureInterval = time.Second

// An Embedded is a member that founds its own cluster, and is the proxy's only way
// to it. So if its tokens are refused it is not stopped, and gives the reason in
// answer to every call.
type Embedded struct {
	dir      *Dir
	log      *zap.Logger
	guard    *tokens.Guard
	endpoint upstream.Endpoint
	wanted   atomic.Pointer[Config]

	// member belongs to Run while that runs. It is closed if down is set.
	member *Member
	down   bool
}

// StartEmbedded is Start for a cluster of one. The member needs Run to take logins.
func StartEmbedded(ctx context.Context, dir *Dir, cfg Config, log *zap.Logger) (*Embedded, error) {
	m, err := Start(ctx, dir, cfg, Bootstrap{}, log)
	if err != nil {
		return nil, err
	}
	e := &Embedded{dir: dir, log: log, guard: tokens.NewGuard(tokens.Embedded, log), endpoint: m.Endpoint(), member: m}
	e.wanted.Store(&cfg)
	e.guard.Watch(m.Gate())
	return e, nil
}

// Endpoint stays the same when the member restarts.
func (e *Embedded) Endpoint() upstream.Endpoint { return e.endpoint }

// Configure sets what the member is restarted with if its tokens are refused.
func (e *Embedded) Configure(cfg Config, reach tokens.Reach) {
	e.wanted.Store(&cfg)
	e.guard.Configure(reach)
}

// Run guards the member's tokens until ctx ends.
func (e *Embedded) Run(ctx context.Context) {
	var guarding contain.Group
	defer guarding.Wait()
	guarding.Go(func() { e.guard.Run(ctx) })
	for logged := ""; wake.Sleep(ctx, cureInterval); {
		cfg := *e.wanted.Load()
		if !e.down && !e.guard.Curable(cfg.AuthToken) {
			continue
		}
		err := e.restart(ctx, cfg)
		if err != nil && ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			e.log.Error("the embedded member did not start again", zap.Error(err))
		}
		if errors.Is(err, ErrFailed) {
			return
		}
	}
}

func (e *Embedded) restart(ctx context.Context, cfg Config) error {
	if !e.down {
		e.log.Info("restarting the member with its new auth_token")
		e.member.Close()
		e.down = true
	}
	m, err := start(ctx, e.dir, cfg, Bootstrap{}, e.member.tempDir, e.log)
	if err != nil {
		return err
	}
	e.member, e.down = m, false
	e.guard.Watch(m.Gate())
	return nil
}

// Close stops the member. Run must have returned.
func (e *Embedded) Close() {
	if !e.down {
		e.member.Close()
	}
}
