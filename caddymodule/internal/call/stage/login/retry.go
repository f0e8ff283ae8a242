package login

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// retryPause holds back a failure that clientv3 would otherwise repeat 40 times a second.
const retryPause = 500 * time.Millisecond

// Retry keeps the watches of etcd's Go client through a login that cannot be judged just now. That
// client logs in before it resumes a watch, and closes the watch for good if the login fails with one
// of etcd's own errors, or with any code but Unavailable.
type Retry struct{}

// Concerns takes Authenticate.
func (Retry) Concerns(m *call.Method) bool { return m.Path == pb.Auth_Authenticate_FullMethodName }

// Handle leaves the errors of other clients as they are, and the one that require-leader asks for.
func (Retry) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	reply, err := next(ctx, c)
	passing := status.Code(err) == codes.Unavailable && !upstream.Is(err, rpctypes.ErrGRPCNoLeader) ||
		upstream.Is(err, rpctypes.ErrGRPCRequestTooManyRequests)
	if !passing || c.HTTP.Header.Get(rpctypes.MetadataClientAPIVersionKey) == "" {
		return reply, err
	}
	if c.Small() { // A large request would keep others from its room.
		wake.Sleep(ctx, wake.Allowance(ctx, retryPause))
	}
	if errors.As(rpctypes.Error(err), new(rpctypes.EtcdError)) {
		err = status.Error(codes.Unavailable, "etcd_proxy: log in again: "+status.Convert(err).Message())
	}
	return nil, err
}
