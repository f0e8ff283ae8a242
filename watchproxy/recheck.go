package watchproxy

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
)

// etcd judges a watch once, when it is created. To ask at every create would cost etcd more than
// the watches themselves, so most are let in on a yes that is up to a second old. But the right may
// have been taken away since, and the watch would then last for good.
//
// So such a watch is provisional. Once a second, the provisional watches are checked against
// answers that are newer than they are, and those refused are cancelled. One question serves all
// the watches under a permission, and is also the yes for the next second's creates. After that, a
// watch takes no memory here.

const (
	recheckInterval = time.Second
	// maxRechecks bounds the watches that wait for etcd's answer together.
	maxRechecks = 256
)

var errLogInAgain = status.Error(codes.Unavailable, "etcd_proxy: the token went stale as a watch was being created; log in again")

// A provisional watch was let in on a question from before its create.
type provisional struct {
	call *watchCall
	id   int64
}

// rechecks are the provisional watches. The zero value is ready.
type rechecks struct {
	mu      sync.Mutex
	waiting []provisional
}

func (r *rechecks) add(w provisional) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting = append(r.waiting, w)
}

func (r *rechecks) takeAll() (all []provisional) {
	r.mu.Lock()
	defer r.mu.Unlock()
	all, r.waiting = r.waiting, nil
	return all
}

// recheckWatches returns when ctx ends. A round does not wait for the answers of the one before.
func (p *Proxy) recheckWatches(ctx context.Context) {
	// Without this loop, no watch may be served.
	defer contain.Handle(p.hub.Wreck)
	var asking contain.Group
	defer asking.Wait()
	slots := semaphore.NewWeighted(maxRechecks)
	for next := time.Now(); wake.Sleep(ctx, time.Until(next)); {
		watches := p.rechecks.takeAll()
		since := time.Now()
		next = since.Add(recheckInterval)
		// A credential about which etcd cannot be asked must not keep the slots from the others.
		var unanswered sync.Map
		for _, w := range watches {
			key, end, active := w.call.stream.RangeOf(w.id)
			if !active || p.auth.KnownSince(w.call.who, key, end, since) {
				continue
			}
			if _, failed := unanswered.Load(w.call.who); failed {
				p.rechecks.add(w)
				continue
			}
			if slots.Acquire(ctx, 1) != nil {
				return
			}
			asking.Go(func() {
				defer slots.Release(1)
				err := contain.Do(func() error { return p.auth.TrySince(ctx, w.call.who, key, end, since) })
				if upstream.Denied(err) {
					w.withdraw(err)
				} else if err != nil {
					unanswered.Store(w.call.who, true)
					p.rechecks.add(w)
				}
			})
		}
	}
}

// withdraw gives a watch the refusal that its create would have had a moment later.
//
// A token also goes stale through no fault of its user: it expires, or it is a JWT and any role
// changes. clientv3 would close the watch's channel and drop the reason. If its stream ends instead,
// it logs in again and resumes each watch, which is then judged by the new token.
func (w provisional) withdraw(denial error) {
	if upstream.Stale(denial) && w.call.fromClientV3 {
		w.call.Abort(errLogInAgain)
		return
	}
	w.call.stream.End(w.id, authz.Refusal(denial).Error(), hub.ReasonDenied)
}
