package call

import (
	"context"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// A reply that is converted on its way is in memory several times, and claims that much.
const (
	// RewriteCopies is for one that a stage gives to Rewrite, and DecodeCopies for Decode or Edit.
	RewriteCopies = 2
	DecodeCopies  = 3
	// jsonCopies is for one that the gateway receives, decodes, and writes in base64 to a
	// buffer that grows.
	jsonCopies = 6
)

// A Room is what one call has claimed of max_in_flight_size for its reply. Whoever makes a reply
// claims its size before it is in memory, and the Room adds the copies that will be made of it.
type Room struct {
	claim budget.Claim
	// copies counts those that stages will make, for a moment, and kept those that last until the
	// client has the reply.
	copies, kept int
	// json is the gateway's request, if the call is a unary one of that. large is set once the
	// reply has drawn on the budget.
	json  *http.Request
	large bool
}

func roomFor(c *Call, inFlight *budget.Budget) Room {
	if c.Method.Shape == Unary && !rpc.IsGRPC(c.HTTP) {
		return Room{claim: inFlight.Claim(), copies: jsonCopies, kept: jsonCopies, json: c.HTTP}
	}
	return Room{claim: inFlight.Claim(), copies: 1, kept: 1}
}

// Expect is for a stage that will convert the reply.
func (r *Room) Expect(copies int) { r.copies = max(r.copies, copies) }

func (r *Room) cost(size, copies int) int {
	if size <= budget.Small {
		return size
	}
	r.large = true
	return size * copies
}

// TryPages claims room for pages of this size in all, if that needs no waiting. They are rewritten in place.
func (r *Room) TryPages(size int) bool { return r.claim.Try(r.cost(size, r.kept)) }

// WaitForPages is TryPages for a caller that can wait.
func (r *Room) WaitForPages(ctx context.Context, size int) error {
	return r.wait(ctx, r.cost(size, r.kept), false)
}

// Wait claims room for a reply of etcd's. The reply to a write goes first, as its client could
// not simply ask again.
func (r *Room) Wait(ctx context.Context, size int, toWrite bool) error {
	return r.wait(ctx, r.cost(size, r.copies), toWrite)
}

func (r *Room) wait(ctx context.Context, cost int, toWrite bool) error {
	if !toWrite {
		return r.claim.Wait(ctx, cost)
	}
	err := r.claim.WaitUrgently(ctx, cost)
	// A client takes ResourceExhausted to mean that nothing was done, and would write again.
	if refusal := status.Convert(err); refusal.Code() == codes.ResourceExhausted {
		return status.Error(codes.Unavailable, refusal.Message()+"; the write was carried out, and its reply is dropped")
	}
	return err
}

// fit makes the claim just what a reply needs that is ready to send.
func (r *Room) fit(ctx context.Context, size int, toWrite bool) error {
	cost := r.cost(size, r.kept)
	if err := r.wait(ctx, cost, toWrite); err != nil {
		return err
	}
	return r.claim.Resize(cost)
}

// Release gives back the room of a reply that is no longer in memory.
func (r *Room) Release() { r.claim.Release() }

// leave is Release at the end of the call. The gateway's client gets its reply only after that.
func (r *Room) leave() {
	if r.json != nil && r.large {
		contain.OnDone(r.json.Context(), r.claim.Release)
	} else {
		r.claim.Release()
	}
}
