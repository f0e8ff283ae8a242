package api

import (
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// A Shape says which sides of a call send more than one message.
type Shape uint8

// The shapes.
const (
	Unary Shape = iota
	ServerStream
	Duplex
)

const (
	kvService     = "/etcdserverpb.KV/"
	authService   = "/etcdserverpb.Auth/"
	healthService = "/grpc.health.v1.Health/"
)

type method struct {
	// name is short, such as "KV/Range".
	name              string
	shape             Shape
	request, response protoreflect.MessageType
}

var methods = describe(
	&pb.KV_ServiceDesc, &pb.Watch_ServiceDesc, &pb.Lease_ServiceDesc, &pb.Cluster_ServiceDesc,
	&pb.Maintenance_ServiceDesc, &pb.Auth_ServiceDesc, &v3lockpb.Lock_ServiceDesc,
	&v3electionpb.Election_ServiceDesc, &grpc_health_v1.Health_ServiceDesc,
)

func describe(services ...*grpc.ServiceDesc) map[string]method {
	all := map[string]method{}
	for _, desc := range services {
		service := must(protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(desc.ServiceName))).(protoreflect.ServiceDescriptor)
		for i := range service.Methods().Len() {
			d := service.Methods().Get(i)
			m := method{
				name:     string(service.Name() + "/" + d.Name()),
				request:  must(protoregistry.GlobalTypes.FindMessageByName(d.Input().FullName())),
				response: must(protoregistry.GlobalTypes.FindMessageByName(d.Output().FullName())),
			}
			if d.IsStreamingClient() {
				m.shape = Duplex
			} else if d.IsStreamingServer() {
				m.shape = ServerStream
			}
			all["/"+desc.ServiceName+"/"+string(d.Name())] = m
		}
	}
	return all
}

// must is for descriptors that are compiled in.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// unknownMethod stands for one that a later etcd has added. Duplex can carry any shape.
var unknownMethod = method{name: "other", shape: Duplex}

// lookup reports whether a method is etcd's.
func lookup(fullName string) (method, bool) {
	if m, ok := methods[fullName]; ok {
		return m, true
	}
	pkg, _, _ := strings.Cut(fullName, ".")
	return unknownMethod, pkg == "/etcdserverpb" || pkg == "/v3lockpb" || pkg == "/v3electionpb"
}
