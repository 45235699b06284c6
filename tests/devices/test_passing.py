"""Tensors on a device go into the messages that ranks pass each other, and into an export."""

import dcpfast
import torch
from dcpfast._io.ranks import Ranks
from dcpfast.training.load.links import Link
from support.checkpoints import assert_same, random_bits
from support.devices import on

VALUES = random_bits((40, 50))


def test_a_replica_is_in_its_message_before_that_is_sent(device):
    link = Link(Ranks.alone(), [replica := VALUES.to(device)])
    with link.opened():
        link.pack(parcel := link.parcel([replica], link.buffers[0].zero_()))
        assert_same(parcel.stretches[0].view(VALUES.dtype).view(VALUES.shape), VALUES)


def test_a_replica_has_left_its_message_before_that_is_used_again(device):
    link = Link(Ranks.alone(), [replica := torch.zeros_like(VALUES, device=device)])
    with link.opened():
        parcel = link.parcel([replica], link.buffers[0])
        parcel.stretches[0].copy_(VALUES.view(torch.uint8).flatten())
        link.unpack(parcel)
        parcel.buffer.zero_()
    assert_same(replica, VALUES)


def test_an_export_has_the_work_that_was_enqueued_and_streams_back(device, path):
    model = torch.nn.ParameterDict(on(device, {"weight": torch.ones(40, 50)}))
    model.weight.data.add_(1)
    dcpfast.export(path, model)
    assert_same(dict(dcpfast.tensors(path)), {"weight": torch.full((40, 50), 2.0)})
    ((_, found),) = dcpfast.tensors(path, device)
    assert found.device == device and found.cpu().eq(2).all()
