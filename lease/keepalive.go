package lease

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// maxInFlight is how many of a stream's requests may await replies before the
// next is left unread.
const maxInFlight = 512

// An outcome is the reply to one keep-alive.
type outcome struct {
	resp    *pb.LeaseKeepAliveResponse
	err     error
	settled bool
}

// A keepAliveCall consumes one stream's requests. It has a goroutine only while it has
// replies to send.
type keepAliveCall struct {
	service *Service
	call    *rpc.Stream
	holder  holder
	ids     leaseid.Space
	// changed tells that a reply has left, or that the sender has stopped.
	changed wake.Signal

	// mu guards the rest, and the outcomes.
	mu sync.Mutex
	// awaited has an outcome for each request that has not been answered, in order.
	awaited []*outcome
	// waitingSince is since when none of those has been answered, and shortest is the least TTL so far.
	waitingSince time.Time
	shortest     time.Duration
	// final is whether the client has sent its last request.
	final bool
	// sending is whether there is a sender. None is started once the call has ended.
	sending bool
}

// KeepAlive takes over one LeaseKeepAlive stream, as its consumer. Each request gets one
// reply, in order, and only once etcd has renewed the lease for it. A lease that is foreign to ids
// does not exist.
func (s *Service) KeepAlive(call *rpc.Stream, ids leaseid.Space) error {
	who := upstream.CredentialOf(call.Context(), call.Metadata())
	call.Consume(&keepAliveCall{service: s, call: call, ids: ids, holder: holder{ctx: call.Context(), who: who}})
	return nil
}

func (k *keepAliveCall) Receive(msg []byte) error {
	var req pb.LeaseKeepAliveRequest
	if err := rpc.Unmarshal(msg, &req); err != nil {
		return err
	}
	o := new(outcome)
	k.update(func() {
		if len(k.awaited) == 0 {
			k.waitingSince = time.Now()
		}
		k.awaited = append(k.awaited, o)
	})
	k.service.renew(&k.holder, k.ids.Visible(req.ID), func(resp *pb.LeaseKeepAliveResponse, err error) {
		if err == nil && k.ids.Foreign(req.ID) {
			resp = &pb.LeaseKeepAliveResponse{Header: resp.Header, ID: req.ID}
		} else if err == nil {
			k.service.census.note(resp.ID, resp.TTL, account.Of(k.call).Name())
		}
		k.update(func() {
			*o, k.waitingSince = outcome{resp, err, true}, time.Now()
			if ttl := time.Duration(resp.GetTTL()) * time.Second; ttl > 0 {
				k.shortest = min(ttl, cmp.Or(k.shortest, ttl))
			}
		})
	})
	return k.await(k.call.Context(), func() bool { return len(k.awaited) <= maxInFlight })
}

// Overdue reports whether a renewal has waited for a quarter of a TTL. clientv3 sends it after a third,
// so its holder then has time to try elsewhere.
func (k *keepAliveCall) Overdue() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return len(k.awaited) > 0 && time.Since(k.waitingSince) >= k.shortest/4
}

func (k *keepAliveCall) Drained(final bool) {
	if final {
		k.update(func() { k.final = true })
	}
}

func (k *keepAliveCall) Close(error) {
	k.service.pool.leave(&k.holder)
	_ = k.await(context.Background(), func() bool { return !k.sending })
}

// update makes a change under the lock, and starts a sender if that has given it work.
func (k *keepAliveCall) update(change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	change()
	if !k.sending && k.hasWork() {
		k.sending = true
		contain.Warm(k.send)
	}
}

// hasWork needs the lock.
func (k *keepAliveCall) hasWork() bool {
	if k.call.Context().Err() != nil {
		return false
	}
	if len(k.awaited) == 0 {
		return k.final
	}
	return k.awaited[0].settled
}

// await tests cond under the lock.
func (k *keepAliveCall) await(ctx context.Context, cond func() bool) error {
	return k.changed.Until(ctx, func() bool {
		k.mu.Lock()
		defer k.mu.Unlock()
		return cond()
	})
}

// send writes the replies that are ready, and flushes them together.
func (k *keepAliveCall) send() {
	defer k.changed.Broadcast()
	defer k.update(func() { k.sending = false })
	defer contain.Handle(k.call.Abort)

	ready, last := k.takeReady()
	for _, o := range ready {
		err := o.err
		if err == nil {
			err = k.call.Send(o.resp)
		}
		if err != nil {
			k.call.Abort(err)
			return
		}
	}
	if last {
		k.call.Finish()
	} else if err := k.call.Flush(); err != nil {
		k.call.Abort(err)
	}
}

// takeReady also reports whether no reply will follow these.
func (k *keepAliveCall) takeReady() (ready []*outcome, last bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	n := slices.IndexFunc(k.awaited, func(o *outcome) bool { return !o.settled })
	if n < 0 {
		ready, k.awaited = k.awaited, nil
		return ready, k.final
	}
	ready, k.awaited = k.awaited[:n], k.awaited[n:]
	return ready, false
}

// renew calls finish when the lease has been renewed or cannot be.
func (s *Service) renew(h *holder, id int64, finish answer) {
	attempt := s.keeper.table.begin(id)
	settle := func(resp *pb.LeaseKeepAliveResponse, err error) {
		s.keeper.table.end(attempt, err != nil && refusal(err) == nil)
		finish(resp, err)
	}
	// settleBy is for an outcome that takes further calls to etcd.
	settleBy := func(find func() (*pb.LeaseKeepAliveResponse, error)) {
		s.confirmations.add(h.ctx, func() {
			defer contain.Handle(func(err error) { settle(nil, err) })
			settle(find())
		})
	}
	s.ask(h, id, func(resp *pb.LeaseKeepAliveResponse, err error) {
		switch strict := s.strict.Load(); {
		case strict && resp.GetTTL() > 0:
			renewed := time.Now()
			settleBy(func() (*pb.LeaseKeepAliveResponse, error) { return s.confirm(h, resp, renewed) })
		case strict && upstream.Is(err, rpctypes.ErrGRPCPermissionDenied):
			settleBy(func() (*pb.LeaseKeepAliveResponse, error) { return s.retryDenied(h, id) })
		default:
			settle(resp, err)
		}
	})
}

// ask has etcd renew a lease.
func (s *Service) ask(h *holder, id int64, finish answer) {
	s.pool.renew(h, id, func(resp *pb.LeaseKeepAliveResponse, err error) {
		header := resp.GetHeader()
		s.mirror.Observe(header.GetClusterId(), header.GetRevision(), header.GetRaftTerm())
		finish(resp, err)
	})
}

// askAgain is ask for a caller that can wait.
func (s *Service) askAgain(h *holder, id int64) (*pb.LeaseKeepAliveResponse, error) {
	again := make(chan outcome, 1)
	s.ask(h, id, func(resp *pb.LeaseKeepAliveResponse, err error) { again <- outcome{resp: resp, err: err} })
	o := <-again
	return o.resp, o.err
}

// confirm returns what strict mode answers to a renewal that etcd has made.
func (s *Service) confirm(h *holder, resp *pb.LeaseKeepAliveResponse, renewed time.Time) (*pb.LeaseKeepAliveResponse, error) {
	alive, err := s.keeper.confirm(h.ctx, resp.ID, time.Duration(resp.TTL)*time.Second, resp.Header.GetRaftTerm())
	if !alive {
		return &pb.LeaseKeepAliveResponse{Header: resp.Header, ID: resp.ID}, err
	}
	if time.Since(renewed) <= longPause {
		return resp, nil
	}
	// etcd's countdown has run meanwhile, perhaps to its end. So both start again. That
	// needs no second confirmation, which on a slow cluster would be as late as the first.
	defer s.keeper.table.end(s.keeper.table.begin(resp.ID), true)
	return s.askAgain(h, resp.ID)
}

// retryDenied asks once more for a renewal that etcd has denied. The cause may be an expired owner
// key, which is attached to the lease and which the holder may not write. The holder should then
// hear that its lease is gone, and keep its stream for its other leases.
func (s *Service) retryDenied(h *holder, id int64) (*pb.LeaseKeepAliveResponse, error) {
	ctx, cancel := context.WithTimeout(h.ctx, ledgerTimeout)
	defer cancel()
	if rec, err := s.ledger.read(ctx, id); err == nil && rec.expired {
		_ = s.keeper.finish(ctx, id) // If it fails, the holder is denied again.
	}
	resp, err := s.askAgain(h, id)
	if resp.GetTTL() > 0 {
		return s.confirm(h, resp, time.Now())
	}
	return resp, err
}
