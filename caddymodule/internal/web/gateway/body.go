package gateway

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

const (
	// readGrace is how long a read of the body may go on after its call has
	// ended. Interrupting one costs an HTTP/1 client its connection.
	readGrace = 500 * time.Millisecond
	// maxDrain is how much of the body is read then, to keep that connection.
	maxDrain = 1 << 20
)

// A requestBody is the body of a JSON request. For a stream, the generated code
// reads it in a goroutine that it never waits for. Reading after the handler
// has returned can panic in net/http, where nothing would recover.
type requestBody struct {
	src    io.Reader
	duplex bool
	// refuse ends the call with a status.
	refuse context.CancelCauseFunc

	// claim covers the most that was read for one message, as a decoder keeps its
	// buffer. message counts the bytes of the present one.
	claim            budget.Claim
	message, largest int

	// first gets the result of decoding the first message.
	first chan error

	// turn is held during a read, and for good once detach has it.
	turn     chan struct{}
	detached chan struct{}
}

func newRequestBody(src io.Reader, duplex bool, refuse context.CancelCauseFunc, claim budget.Claim) *requestBody {
	return &requestBody{
		src: src, duplex: duplex, refuse: refuse, claim: claim,
		first: make(chan error, 1), turn: make(chan struct{}, 1), detached: make(chan struct{}),
	}
}

func (b *requestBody) Read(p []byte) (int, error) {
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
	case <-b.detached:
		return 0, io.EOF
	}
	n, err := b.src.Read(p)
	b.message += n
	b.largest = max(b.largest, b.message)
	if full := b.claim.Resize(b.largest); full != nil {
		b.refuse(full)
		return 0, full
	}
	return n, err
}

// nextMessage is for the reader to call between messages.
func (b *requestBody) nextMessage() { b.message = 0 }

// Close leaves the body to the server.
func (*requestBody) Close() error { return nil }

// detach returns once no read of r's body is in progress, and none can start.
func (b *requestBody) detach(w http.ResponseWriter, r *http.Request) {
	defer b.claim.Release()
	if !b.duplex {
		return
	}
	contain.Go(func() {
		defer close(b.detached)
		b.turn <- struct{}{}
		if r.ProtoMajor == 1 {
			// In full duplex, net/http drops the connection under the client's
			// next request if it has to finish reading this one itself.
			_, _ = io.CopyN(io.Discard, b.src, maxDrain)
		}
	})
	if r.ProtoMajor > 1 {
		_ = r.Body.Close() // That ends a read, at no cost to the connection.
	}
	ended, end := context.WithCancel(context.Background())
	end()
	for {
		select {
		case <-b.detached:
			return
		case <-time.After(readGrace):
			// This repeats because Caddy moves the deadline as a read starts.
			rpc.Interrupt(ended, w, r)()
		}
	}
}
