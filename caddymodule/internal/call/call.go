package call

import (
	"errors"
	"net/http"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// AskOperator ends an error whose cause a caller may not see, as that can hold etcd's addresses.
const AskOperator = `; "caddy etcd status" gives the cause`

// ErrLoop refuses a request that has passed this proxy before.
var ErrLoop = status.Error(codes.FailedPrecondition, "etcd_proxy: the request came from this proxy; one of its endpoints is its own address")

// A Call is one RPC, whichever protocol has brought it, and what the stages have learned of it.
type Call struct {
	Stream *rpc.Stream
	// HTTP is the request that carries the call. It is nil once the stages have returned, so that a
	// stream does not keep it.
	HTTP   *http.Request
	Method *Method
	Began  time.Time
	Caller Caller
	// Account is set by the first stage.
	Account *account.Call

	// Namespace is where the caller's keys are stored. It is set before the request is decoded,
	// so every stage sees keys as they are stored.
	Namespace keyspace.Namespace
	// Leases is the IDs of the namespace's leases. To the caller, those of other namespaces do not exist.
	Leases leaseid.Space
	// Message is the request, once that is decoded. A stage that changes it calls Changed.
	Message proto.Message
	// Writes is whether the call could change the cluster.
	Writes  bool
	request request
	// Room is what the reply has of the handler's budget.
	Room Room

	// OnWatch, unless nil, is told of each request of a watch stream: the range of a create as it is
	// stored, and otherwise nil. It must not keep that.
	OnWatch func(key, end []byte)

	// ForEtcd keeps the mirror from answering. Member, unless nil, is the one that is to answer.
	ForEtcd bool
	Member  *pb.Member
	// Sent is set when the request leaves for etcd.
	Sent bool
}

// New returns a call whose large messages draw on inFlight. It must be closed.
func New(stream *rpc.Stream, r *http.Request, from Origin, inFlight *budget.Budget) *Call {
	m, _ := Lookup(stream.Method())
	stream.LimitRequests(inFlight)
	c := &Call{Stream: stream, HTTP: r, Method: m, Began: time.Now(), Writes: !m.Has(Harmless)}
	c.Caller = callerOf(stream, r, from)
	c.request = request{budget: inFlight, decoded: inFlight.Claim()}
	c.Room = roomFor(c, inFlight)
	return c
}

// Close gives back the call's share of the budget. Its stream may go on.
func (c *Call) Close() {
	c.request.decoded.Release()
	c.Room.leave()
	c.HTTP = nil
}

// Is reports whether the call is of the method with this path.
func (c *Call) Is(path string) bool { return c.Method.Path == path }

// AlsoOnWatch adds f to OnWatch.
func (c *Call) AlsoOnWatch(f func(key, end []byte)) {
	if earlier := c.OnWatch; earlier != nil {
		c.OnWatch = func(key, end []byte) { earlier(key, end); f(key, end) }
	} else {
		c.OnWatch = f
	}
}

// AsksOnlyPermission reports whether the call is a lower tier's question about a caller's rights.
// That tier relies on the answer being etcd's, and new.
func (c *Call) AsksOnlyPermission() bool {
	switch req := c.Message.(type) {
	case *pb.RangeRequest:
		return req.Revision == upstream.ImpossibleRevision
	case *pb.HashKVRequest:
		return req.Revision == upstream.ImpossibleRevision
	}
	return false
}

// MayHaveRun reports whether etcd may have carried out a request that has failed with err, or may
// yet do so.
func (c *Call) MayHaveRun(err error) bool {
	switch status.Code(err) {
	case codes.InvalidArgument, codes.NotFound, codes.OutOfRange, codes.FailedPrecondition, codes.Unimplemented:
		return false
	}
	// "database space exceeded" is no refusal: etcd stores the write that finds it full.
	refused := upstream.Denied(err) || upstream.Is(err, refusals...)
	return c.Sent && !refused
}

// AsOfLockService returns an error of etcd's as its Lock and Election services would. They make their
// calls with a client of their own, whose errors lose their code.
func AsOfLockService(err error) error {
	if errors.Is(err, rpctypes.ErrGRPCNoLeader) {
		return err // That comes before the service is reached.
	}
	return rpctypes.Error(err)
}

// refusals are told by their text, as etcd's locks and elections give every error the code Unknown.
var refusals = []error{
	upstream.ErrUnreachable, rpctypes.ErrGRPCRequestTooManyRequests, rpctypes.ErrGRPCLeaseNotFound, rpctypes.ErrGRPCEmptyKey,
	rpctypes.ErrGRPCRequestTooLarge, concurrency.ErrElectionNotLeader, v3election.ErrMissingLeaderKey,
}

// An Origin is what the HTTP server knows of where a request comes from.
type Origin struct {
	account.Entrance
	// Conn is nil if the server does not show it.
	Conn *moving.Connection
	// IP is empty if the client has none.
	IP string
}

// A Caller is who makes a call. Its name is that of the call's Account.
type Caller struct {
	Origin
	// Credential is who it is to etcd.
	Credential upstream.Credential
	// certified is the name in its verified certificate, if any.
	certified string
}

func callerOf(stream *rpc.Stream, r *http.Request, from Origin) Caller {
	caller := Caller{Origin: from, Credential: upstream.CredentialOf(stream.Context(), stream.Metadata())}
	if r.TLS != nil && len(r.TLS.VerifiedChains) > 0 {
		caller.certified = r.TLS.VerifiedChains[0][0].Subject.CommonName
	}
	return caller
}

// Bearer is the caller's name for as long as it is not known to be a user.
func (c *Caller) Bearer() account.Name {
	switch {
	case c.certified != "":
		return account.NameOf(account.Cert, c.certified)
	case c.IP != "":
		return account.NameOf(account.IP, c.IP)
	}
	return account.IP + account.Local
}
