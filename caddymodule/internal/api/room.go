package api

import (
	"context"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A reply that is converted on its way is in memory several times, and claims that much.
const (
	// filterCopies is for one that is decoded, changed and encoded again.
	filterCopies = 3
	// jsonCopies is for one that the gateway receives, decodes, and writes in base64 to a
	// buffer that grows.
	jsonCopies = 6
)

// A replyRoom is what one call has claimed of max_in_flight_size for its reply. Its methods
// take the bytes that the call itself holds, and add what the JSON gateway makes of them.
type replyRoom struct {
	claim budget.Claim
	json  *http.Request
	unary bool
	// gateway is the JSON request whose reply has been claimed, if any.
	gateway *http.Request
}

func (h *Handler) roomFor(op *operation) replyRoom {
	return replyRoom{claim: h.inFlight.Claim(), json: op.json, unary: op.method.shape == Unary}
}

func (r *replyRoom) cost(size int) int {
	if size <= budget.Small || !r.unary {
		return size
	}
	r.gateway = r.json
	if r.gateway != nil {
		return size * jsonCopies
	}
	return size
}

func (r *replyRoom) try(size int) bool { return r.claim.Try(r.cost(size)) }

func (r *replyRoom) wait(ctx context.Context, size int) error { return r.claim.Wait(ctx, r.cost(size)) }

// waitUrgently is wait for the reply to a write. A client takes ResourceExhausted to mean that
// nothing was done, and would write again.
func (r *replyRoom) waitUrgently(ctx context.Context, size int) error {
	err := r.claim.WaitUrgently(ctx, r.cost(size))
	if refusal := status.Convert(err); refusal.Code() == codes.ResourceExhausted {
		return status.Error(codes.Unavailable, refusal.Message()+"; the write was carried out, and its reply is dropped")
	}
	return err
}

// shrink gives back what a reply that is ready to send does not need.
func (r *replyRoom) shrink(size int) { _ = r.claim.Resize(r.cost(size)) }

// leave gives back the room, once the client has the reply. The gateway's client gets that
// only after the call has ended, so its room must not be used again.
func (r *replyRoom) leave() {
	if r.gateway != nil {
		contain.OnDone(r.gateway.Context(), r.claim.Release)
	} else {
		r.claim.Release()
	}
}
