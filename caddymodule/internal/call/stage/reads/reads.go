// Package reads answers Range from the mirror. Whatever is in doubt goes on to etcd, whose answer or
// refusal is right by definition: an invalid request, a caller who may not be allowed, a mirror
// that is not following or lacks some of the keys.
package reads

import (
	"context"
	"errors"
	"time"

	"github.com/coreos/go-semver/semver"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// mirrorPatience is how long a read waits for its permission and for a mirror that lags,
	// before etcd is asked instead. Waiting for room and reading do not count.
	mirrorPatience = 2 * time.Second
	// lastWordWait is how long a stale read waits for an etcd that is not yet known to be lost.
	lastWordWait = 250 * time.Millisecond
	// maxViews is how often a read starts, if its store is replaced or compacted under it.
	maxViews = 3
)

// A View is the mirror at one moment. Its reads fail with mirror.ErrNoAnswer once it is out of date.
type View interface {
	Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error)
	Scan(ctx context.Context, req *pb.RangeRequest, visit func([]*mvccpb.KeyValue) bool) (*pb.RangeResponse, error)
}

// A Mirror is the proxy's copy of the keyspace.
type Mirror[V View] interface {
	Covers(key, end []byte) bool
	View(context.Context) (V, error)
	StaleView() (_ V, currentAt time.Time, _ error)
}

// Rights is what etcd says, or has said, of who may read a range.
type Rights interface {
	Try(ctx context.Context, who upstream.Credential, key, end []byte) error
	Answers(ctx context.Context, who upstream.Credential, key, end []byte) bool
	WasAllowed(who upstream.Credential, key, end []byte, lost time.Time) bool
}

// An Upstream is the member in use.
type Upstream interface {
	Fault() error
	ReleaseBefore(semver.Version) bool
}

// Stage passes on the reads that the mirror does not answer.
type Stage[V View] struct {
	Mirror   Mirror[V]
	Rights   Rights
	Upstream Upstream
	// Fault says why the proxy is not ready.
	Fault func() error
	// StaleFor is how long after etcd is lost the mirror answers serializable reads.
	StaleFor time.Duration
}

// Concerns takes Range.
func (*Stage[V]) Concerns(m *call.Method) bool { return m.Path == pb.KV_Range_FullMethodName }

// Handle tries the mirror first.
func (s *Stage[V]) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	req := c.Message.(*pb.RangeRequest)
	if c.ForEtcd || c.AsksOnlyPermission() || !valid(req) || !s.Mirror.Covers(req.Key, req.RangeEnd) {
		return next(ctx, c)
	}
	l := &listing{call: c, req: req}
	// The mirror has the code of 3.7, which answers keys_only from its index, where there
	// are no leases. Older releases read each row and drop only its value.
	if req.KeysOnly && s.Upstream.ReleaseBefore(version.V3_7) {
		l.req, l.dropValues = proto.CloneOf(req), true
		l.req.KeysOnly = false
	}
	for range maxViews {
		view, err := s.viewFor(ctx, c, req)
		if err != nil {
			break
		}
		if reply, err := l.read(ctx, view); !errors.Is(err, mirror.ErrNoAnswer) {
			return reply, err
		}
	}
	c.Room.Release()
	return next(ctx, c)
}

func valid(req *pb.RangeRequest) bool {
	_, knownOrder := pb.RangeRequest_SortOrder_name[int32(req.SortOrder)]
	_, knownTarget := pb.RangeRequest_SortTarget_name[int32(req.SortTarget)]
	return len(req.Key) > 0 && knownOrder && knownTarget
}

func (s *Stage[V]) viewFor(ctx context.Context, c *call.Call, req *pb.RangeRequest) (View, error) {
	view, err := s.currentView(ctx, c.Caller.Credential, req)
	takesStale := s.StaleFor > 0 && req.Serializable && !upstream.RequiresLeader(c.Stream.Metadata())
	if err != nil && takesStale && !upstream.Denied(err) {
		return s.staleView(ctx, c.Caller.Credential, req)
	}
	return view, err
}

// currentView returns the mirror, if that is current and who may read what req asks for.
func (s *Stage[V]) currentView(ctx context.Context, who upstream.Credential, req *pb.RangeRequest) (View, error) {
	ctx, cancel := wake.Briefly(ctx, mirrorPatience)
	defer cancel()
	if s.Fault() != nil {
		return nil, mirror.ErrNoAnswer
	}
	if err := s.Rights.Try(ctx, who, req.Key, req.RangeEnd); err != nil {
		return nil, err
	}
	return s.Mirror.View(ctx)
}

// staleView returns the mirror if etcd is lost, the mirror was current lately, and etcd had let who
// read what req asks for.
func (s *Stage[V]) staleView(ctx context.Context, who upstream.Credential, req *pb.RangeRequest) (View, error) {
	ctx, cancel := wake.Briefly(ctx, lastWordWait)
	defer cancel()
	// A member without a leader still answers a serializable read. And the upstream takes a moment to
	// notice a loss.
	fault := s.Upstream.Fault()
	if errors.Is(fault, rpctypes.ErrNoLeader) || fault == nil && s.Rights.Answers(ctx, who, req.Key, req.RangeEnd) {
		return nil, mirror.ErrNoAnswer
	}
	view, currentAt, err := s.Mirror.StaleView()
	if err != nil || time.Since(currentAt) > s.StaleFor || !s.Rights.WasAllowed(who, req.Key, req.RangeEnd, currentAt) {
		return nil, mirror.ErrNoAnswer
	}
	return view, nil
}
