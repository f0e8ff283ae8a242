package tokens

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/auth"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// logIn is etcd's Authenticate for a member that signs JWTs, less the raft entry. A JWT is
// checked by its signature, so no other member needs to hear of it.
func logIn(ctx context.Context, server *etcdserver.EtcdServer, req *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	// As etcd does, leave no password for its interceptors to log.
	defer func() { req.Password = "" }()

	// After this the member has every change of users that came before the login.
	if err := server.LinearizableReadNotify(ctx); err != nil {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	token, err := sign(ctx, server.AuthStore(), req.Name, req.Password)
	switch {
	case errors.Is(err, auth.ErrAuthNotEnabled):
		return nil, rpctypes.ErrGRPCAuthNotEnabled
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return nil, err
	case err != nil:
		server.Logger().Warn("invalid authentication was requested", zap.String("user", req.Name), zap.Error(err))
		if errors.Is(err, auth.ErrAuthFailed) {
			return nil, rpctypes.ErrGRPCAuthFailed
		}
		return nil, err
	}
	header := &pb.ResponseHeader{
		ClusterId: uint64(server.Cluster().ID()), MemberId: uint64(server.MemberID()),
		Revision: server.KV().Rev(), RaftTerm: server.Term(),
	}
	return &pb.AuthenticateResponse{Header: header, Token: token}, nil
}

// sign returns a JWT for the revision of the users at which the password was right.
//
// etcd refuses a JWT once the users have changed since its revision. The store signs with its
// latest revision, so a token that was signed after such a change is dropped. It would
// otherwise outlive the password that bought it.
func sign(ctx context.Context, users auth.AuthStore, name, password string) (string, error) {
	for ctx.Err() == nil {
		checked, err := users.CheckPassword(name, password)
		if err != nil {
			return "", err
		}
		signed, err := users.Authenticate(ctx, name, "")
		if err != nil {
			return "", err
		}
		if users.Revision() == checked {
			return signed.Token, nil
		}
	}
	return "", ctx.Err()
}
