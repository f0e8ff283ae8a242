package lease

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// maxInFlight is how many of a stream's requests may await replies before the
// next is left unread.
const maxInFlight = 512

// An outcome is the reply to one keep-alive, and a link in its stream's order.
type outcome struct {
	// resp and err are set before done is closed.
	resp *pb.LeaseKeepAliveResponse
	err  error
	done chan struct{}
	// next gets the following request's outcome, or is closed if there is none.
	next chan *outcome
}

// KeepAlive serves one LeaseKeepAlive stream. Each request gets one reply, in
// order, and only once etcd has renewed the lease for it.
func (s *Service) KeepAlive(call *rpc.Stream) error {
	first, window := make(chan *outcome, 1), make(chan struct{}, maxInFlight)
	var reader contain.Group
	reader.Go(func() {
		defer contain.Handle(call.Abort)
		if err := s.readKeepAlives(call, first, window); err != nil {
			call.Abort(err)
		}
	})
	err := writeKeepAlives(call, first, window)
	call.Abort(err)
	reader.Wait()
	return err
}

func (s *Service) readKeepAlives(call *rpc.Stream, last chan *outcome, window chan<- struct{}) error {
	ctx, token := call.Context(), upstream.Token(call.Metadata())
	for {
		msg, err := call.Recv()
		if errors.Is(err, io.EOF) {
			close(last)
			return nil
		}
		var req pb.LeaseKeepAliveRequest
		if err == nil {
			err = rpc.Unmarshal(msg, &req)
		}
		if err != nil {
			return err
		}
		o := &outcome{done: make(chan struct{}), next: make(chan *outcome, 1)}
		s.renew(ctx, token, req.ID, o)
		last <- o
		last = o.next
		select {
		case window <- struct{}{}:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func writeKeepAlives(call *rpc.Stream, next <-chan *outcome, window <-chan struct{}) error {
	w := lazyFlusher{call: call}
	for {
		o, err := receive(&w, next)
		if o == nil {
			return err
		}
		if _, err := receive(&w, o.done); err != nil {
			return err
		}
		if o.err != nil {
			return o.err
		}
		if err := call.Send(o.resp); err != nil {
			return err
		}
		w.written, next = true, o.next
		if _, err := receive(&w, window); err != nil {
			return err
		}
	}
}

// A lazyFlusher flushes only before a wait, so replies that are ready together
// go out together.
type lazyFlusher struct {
	call    *rpc.Stream
	written bool
}

func receive[T any](w *lazyFlusher, from <-chan T) (v T, err error) {
	select {
	case v = <-from:
		return v, nil
	default:
	}
	if w.written {
		if w.written, err = false, w.call.Flush(); err != nil {
			return v, err
		}
	}
	select {
	case v = <-from:
		return v, nil
	case <-w.call.Context().Done():
		return v, context.Cause(w.call.Context())
	}
}

// renew settles o in the background.
func (s *Service) renew(ctx context.Context, token string, id int64, o *outcome) {
	attempt := s.keeper.table.begin(id)
	settle := func(resp *pb.LeaseKeepAliveResponse, err error) {
		s.keeper.table.end(attempt, err != nil && refusal(err) == nil)
		if err == nil {
			s.census.note(id, resp.TTL)
		}
		o.resp, o.err = resp, err
		close(o.done)
	}
	s.ask(ctx, token, id, func(resp *pb.LeaseKeepAliveResponse, err error) {
		if err != nil || resp.TTL <= 0 || !s.strict.Load() {
			settle(resp, err)
			return
		}
		contain.Go(func() {
			defer contain.Handle(func(err error) { settle(nil, err) })
			settle(s.confirm(ctx, token, resp))
		})
	})
}

// ask has etcd renew a lease. finish must not block.
func (s *Service) ask(ctx context.Context, token string, id int64, finish func(*pb.LeaseKeepAliveResponse, error)) {
	s.pool.renew(token, renewal{ctx: ctx, id: id, finish: func(resp *pb.LeaseKeepAliveResponse, err error) {
		header := resp.GetHeader()
		s.mirror.Observe(header.GetClusterId(), header.GetRevision(), header.GetRaftTerm())
		finish(resp, err)
	}})
}

// confirm returns what strict mode answers to a renewal that etcd has made.
func (s *Service) confirm(ctx context.Context, token string, resp *pb.LeaseKeepAliveResponse) (*pb.LeaseKeepAliveResponse, error) {
	renewed := time.Now()
	alive, err := s.keeper.confirm(ctx, resp.ID, time.Duration(resp.TTL)*time.Second, resp.Header.GetRaftTerm())
	if !alive {
		resp.TTL = 0
		return resp, err
	}
	if time.Since(renewed) <= longPause {
		return resp, nil
	}
	// etcd's countdown has run meanwhile, perhaps to its end. So both start again. That
	// needs no second confirmation, which on a slow cluster would be as late as the first.
	defer s.keeper.table.end(s.keeper.table.begin(resp.ID), true)
	again := outcome{done: make(chan struct{})}
	s.ask(ctx, token, resp.ID, func(resp *pb.LeaseKeepAliveResponse, err error) {
		again.resp, again.err = resp, err
		close(again.done)
	})
	<-again.done
	return again.resp, again.err
}
